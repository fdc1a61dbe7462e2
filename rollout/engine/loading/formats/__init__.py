"""The loader "auto": `search` finds what a checkpoint holds, one reader lists its tensors, and `auto` streams them."""
