"""Plans a model's memory, and puts it together with its drafters on a back end."""
