"""A message is its author, perhaps a name, the kind of its content, that content, and an end."""

SYSTEM = "<|message_system|>"
USER = "<|message_user|>"
MODEL = "<|message_model|>"
TOOL = "<|message_tool|>"

TEXT = "<|content_text|>"
THINKING = "<|content_thinking|>"
DECLARATION = "<|content_xml|>"  # which holds JSON, despite its name
CALL = "<|content_invoke_tool_json|>"
TEXT_CALL = "<|content_invoke_tool_text|>"  # of a kind of tool that no request can declare

END_MESSAGE = "<|end_message|>"
END_TURN = "<|content_model_end_sampling|>"

NEEDED = (SYSTEM, USER, MODEL, TOOL, TEXT, THINKING, DECLARATION, CALL, END_MESSAGE, END_TURN)
