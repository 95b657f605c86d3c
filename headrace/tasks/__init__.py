"""The data half of each built-in task, as a list of fields. Runs record these modules' and classes' names."""
