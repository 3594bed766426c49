import re

from helpers import REPOSITORY_ROOT

from fl_crypt.cli.main import build_parser
from fl_crypt.jobs.compose import compose_config


def get_run_epilog():
    return build_parser().parse_args(["run"]).command.parser.epilog


def test_run_help_shows_valid_overrides():
    common_keys_text = get_run_epilog().partition("groups:")[0]

    config = compose_config(re.findall(r"\S+=\S+", common_keys_text))

    assert config.federation.rounds == 20


def test_run_help_lists_every_config_choice():
    groups_text = get_run_epilog().partition("groups:")[2].partition("examples:")[0]
    choices_by_group = dict(line.split("=") for line in groups_text.split())

    for path in REPOSITORY_ROOT.glob("conf/*/*.yaml"):
        assert path.stem in choices_by_group[path.parent.name].split("|")
