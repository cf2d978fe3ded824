"""An output is a field that is rendered: the image, a second picture or a mask. All follow the image's plan."""
