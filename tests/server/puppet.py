"""The real command over an engine that does what its prompt says."""

import time

import colibri_py
from colibri_py import api
from colibri_py.cli import main
from tests.generate import scripted
from tests.generate.scripted import CALL, CHAT_STOP, END_OF_THOUGHT, script


class PuppetEngine(scripted.ScriptedEngine):
    def reset(self):
        self._remaining = None

    def forward(self, ids, *, all_logits=False, progress=None):
        if self._remaining is None:
            prompt = bytes(ids).decode()
            while prompt == "hang":  # a prefill with no last layer, which only cancelling ends
                progress(0.5)
                time.sleep(0.005)
            endings = {"fail": [colibri_py.ComputeError("the drive broke")], "call": [CALL, CALL]}
            ending = endings.get(prompt, [])
            self._remaining = iter(script("hm", END_OF_THOUGHT, "one two", *ending, CHAT_STOP))
        return super().forward(ids, all_logits=all_logits, progress=progress)


if __name__ == "__main__":
    api.load_model = lambda *args, **kwargs: scripted.chat_model(PuppetEngine([]))
    main()
