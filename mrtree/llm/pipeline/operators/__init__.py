"""DocETL's operators. Each is a function from its settings and a `Scope` to the steps that carry it out."""
