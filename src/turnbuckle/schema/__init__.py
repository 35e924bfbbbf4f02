"""Internal: everything that reads or rewrites a JSON Schema. No function here changes its argument.

walk          Finds the schemas inside a schema.
resolve       Follows references, and lists the schemas that apply to one value.
compose       Tidies a generated schema, and nests one schema in another.
patterns      Compiles a schema's regular expressions.
validation    Checks a value against a schema.
portable      Rewrites what providers refuse in any mode.
dialects      Rewrites a schema into the subset that a provider takes.
cli_dialects  Does the same for the agent CLIs.
example       Makes a value that fits a schema.
"""
