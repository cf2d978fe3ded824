"""From the data that users have to beton files. No torch."""
