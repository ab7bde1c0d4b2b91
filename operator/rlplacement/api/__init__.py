"""The resource, the plan and the other formats that cross a process boundary.

the resource   spec and status, made of fields, quantity, ranges and selector; crd writes its definition
reading it     yaml_reader and yaml_dialect for the text, parsing for the errors
the plan       plan and summary; plan_codec encodes it, record stores it, published shows it to drivers
the history    progress is what a launcher reports, history stores it, and incidents reads it
names          every annotation and label key
"""
