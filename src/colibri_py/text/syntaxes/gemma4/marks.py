"""The spellings that Google's format for Gemma 4 fixes."""

OPEN_TURN, CLOSE_TURN = "<|turn>", "<turn|>"
OPEN_CHANNEL, CLOSE_CHANNEL = "<|channel>", "<channel|>"
OPEN_CALL, CLOSE_CALL = "<|tool_call>", "<tool_call|>"
OPEN_RESULT = "<|tool_response>"
QUOTE = '<|"|>'  # on both sides of a string, in which nothing is escaped
THINK = "<|think|>"  # in the system turn, where it switches thinking on

# The model's turn goes on after a tool's result, so it ends its calls by opening that result.
STOP_TOKENS = (CLOSE_TURN, OPEN_RESULT)

# These are ordinary text.
THOUGHT = "thought\n"  # the channel's name
CALL = "call:"
