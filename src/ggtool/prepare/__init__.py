"""From a recipe to a loaded model: fetch, graft, plan, load."""
