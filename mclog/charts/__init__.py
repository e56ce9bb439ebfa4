"""Charts of results, and the page that holds them. These modules need the `report` extra."""
