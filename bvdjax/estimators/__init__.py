"""From members' predictions to the terms of the decomposition."""
