"""What only chat needs: messages for the template, and tool calls and reasoning out of the text."""
