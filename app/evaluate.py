"""Scores a saved model without training: on the validation rows if any are set, else on data.path.

headrace evaluate model.init_from=runs/first/best.pt data.path=/lake/photos data.filter="split = 'test'"
"""

from app import command
from app.progress import validation_line
from headrace.config.command_settings import Settings
from train.state.run_dir import RunDir


def main(settings: Settings) -> None:
    from train.workflows.evaluate import evaluate

    run = RunDir(settings)
    print(validation_line(evaluate(settings, run)))
    picture = " and confusion.png" if run.storage.exists(f"{run.url}/confusion.png") else ""
    print(f"Saved result.json{picture} in {run}")


if __name__ == "__main__":
    command.run(main, __doc__, has_ranks=True)
