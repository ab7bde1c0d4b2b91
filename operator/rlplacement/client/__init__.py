"""The driver's side: a placement as it is published in Ray, turned into options for actors."""
