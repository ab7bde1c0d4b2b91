"""A plan as a picture: `picture` says what is where, and `terminal` and `svg` draw it."""
