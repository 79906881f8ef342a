"""No command silently drops an option's value."""

import click

from czsl_cache.cli import czsl, run_command, train


def list_single_valued_options(command, path=()):
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_single_valued_options(subcommand, (*path, name))
    for option in command.params:
        if isinstance(option, click.Option) and not option.is_flag and not option.multiple:
            yield path, option


def test_every_single_valued_option_refuses_two_values(cli):
    cases = list(list_single_valued_options(czsl))
    assert len(cases) > 80
    for path, option in cases:
        default_values = ("0.1", "0.2") if isinstance(option.type, click.FloatRange) else ("100", "101")
        default_values = ("2", "3") if option.name == "topk" else default_values
        first, second = getattr(option.type, "choices", default_values)[:2]
        name = option.opts[0]
        message = cli.get_refusal(*path, name, first, f"{name}={second}")
        assert f"{name} takes one value, but got '{first}' and '{second}'" in message


def test_czsl_train_refuses_two_backbones_between_flags(capsys):
    assert run_command(train.train_head, ["--backbone", "a", "--json", "--resume", "--backbone", "b"]) == 2
    assert "--backbone takes one value, but got 'a' and 'b'" in capsys.readouterr().err


def test_equal_values_and_repeatable_options_are_accepted(cli):
    assert cli.run_json("runs", "--world", "open", "--world", "OPEN", "--where", "lr<1", "--where", "lr>0") == []
