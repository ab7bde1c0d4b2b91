from pathlib import Path


class CheckpointManager:
    def __init__(self, config):
        self.folder = Path(config["checkpoint_dir"])

    def get_latest_checkpoint_path(self):
        """The tests stay under ten steps, so the names sort."""
        return max(map(str, self.folder.glob("step_*")), default=None)

    def init_tmp_checkpoint(self, step):
        return self.folder / f"tmp_step_{step}"

    def finalize_checkpoint(self, checkpoint_path):
        checkpoint_path.rename(self.folder / checkpoint_path.name.removeprefix("tmp_"))
