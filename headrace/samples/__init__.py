"""The basis of every task: the rows that it is given, and the interface that turns them into arrays."""
