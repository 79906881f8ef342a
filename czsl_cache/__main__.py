from .cli.scripts import run_czsl

run_czsl()
