"""Write the benchmark's slice of Kimi K3: its first layers at full width, with random weights."""

from pathlib import Path

import click

from colibri_py.errors import ColibriError
from colibri_py.files import read_json
from tests.support.k3_layout import moe_layers, write_k3_weights
from tests.support.random_tensors import write_json

LAYERS = 4  # one period of the model: three KDA layers and one MLA, the first with a dense MLP
EXPERTS = 128  # few enough to stay in memory; a token still takes its full number of them
VOCABULARY = 8192  # keeps the head's share of a token near its share in the whole model


def write_slice(config_file: Path, folder: Path) -> None:
    config = read_json(config_file)
    if config.get("model_type") != "kimi_k3" or "text_config" not in config:
        raise click.ClickException(f"{config_file} is not Kimi K3's config.json")
    if folder.exists() and any(folder.iterdir()):
        raise click.ClickException(f"{folder} is not empty")

    settings = config["text_config"]
    settings.update(num_hidden_layers=LAYERS, num_experts=EXPERTS, vocab_size=VOCABULARY)
    for token, key in enumerate(("bos_token_id", "eos_token_id", "pad_token_id"), VOCABULARY - 3):
        config[key] = settings[key] = token
    linear = settings["linear_attn_config"]
    for kind in ("kda_layers", "full_attn_layers"):
        linear[kind] = [number for number in linear[kind] if number <= LAYERS]  # counted from one

    folder.mkdir(parents=True, exist_ok=True)
    write_k3_weights(folder, settings, dict.fromkeys(moe_layers(settings), EXPERTS))
    write_json(folder / "config.json", config)


@click.command()
@click.argument("config", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(config: Path, folder: Path) -> None:
    """Write a 12.7 GB slice of Kimi K3 to FOLDER, given the release's config.json as CONFIG.

    The slice has the real widths and layout, random weights and no tokenizer.
    """
    try:
        write_slice(config, folder)
    except (ColibriError, OSError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
