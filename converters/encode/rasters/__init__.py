"""Images that are more than a picture for the eye: deeper than 8 bits, with other bands, or too large to hold."""
