"""One module for each turn syntax that a family can name in `ChatFacts.syntax`.

Each has `load_format(family, folder, config, tokenizer)`, which returns a `ChatFormat`, or None if
the folder cannot chat. Most subclass `TemplateFormat`, and replace its parser and its grammar.
"""
