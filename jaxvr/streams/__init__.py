"""Data that is read a block at a time, and never held whole."""
