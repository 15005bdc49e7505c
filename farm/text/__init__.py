"""Text for and from people: formatting numbers and tables, and parsing the values of options."""
