"""The commands of `kvgrid`. No code that serves requests imports them."""
