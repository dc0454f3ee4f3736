"""Compares the stand-in framework's headers with what Apple declares.

Both sides are read into facts: a dict from a subject, such as "-[MTLBuffer contents]", to what is
declared about it, such as "void* ()", with types spelled as in Objective-C.
"""
