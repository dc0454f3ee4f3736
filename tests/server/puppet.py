"""The real command over an engine that does what its prompt says."""

import time

import colibri_py
from colibri_py import api
from colibri_py.cli import main
from tests.generate import scripted
from tests.generate.scripted import CALL, CHAT_STOP, END_OF_THOUGHT, script


class PuppetEngine(scripted.ScriptedEngine):
    def script_for(self, prompt, progress):
        text = bytes(prompt).decode()
        while text == "hang":  # a prefill with no last layer, which only cancelling ends
            progress(0.5)
            time.sleep(0.005)
        endings = {"fail": [colibri_py.ComputeError("the drive broke")], "call": [CALL, CALL]}
        return script("hm", END_OF_THOUGHT, "one two", *endings.get(text, []), CHAT_STOP)


if __name__ == "__main__":
    api.load_model = lambda *args, **kwargs: scripted.chat_model(PuppetEngine([]))
    main()
