"""The checkpoint format, its atomic store, saving in the background, and loading weights."""
