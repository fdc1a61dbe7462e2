"""One rank's control plane: it answers clients, and carries out updates and sleeps."""
