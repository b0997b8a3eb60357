"""What a table's files mean, for each kind of table. `table` is the interface, and the place to start."""
