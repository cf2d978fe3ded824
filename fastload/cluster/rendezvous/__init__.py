"""How nodes find each other, and keep strangers out."""
