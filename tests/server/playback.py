"""The real command over a model that writes whatever it is asked to."""

from colibri_py import api
from colibri_py.cli import main
from tests.generate.playback import playback_model

if __name__ == "__main__":
    api.load_model = lambda *args, **kwargs: playback_model()
    main()
