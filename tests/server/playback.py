"""The real command over a model that writes whatever it is asked to."""

import colibri_py
from colibri_py.cli import main
from tests.generate.playback import playback_model

if __name__ == "__main__":
    colibri_py.load = lambda *args, **kwargs: playback_model()
    main()
