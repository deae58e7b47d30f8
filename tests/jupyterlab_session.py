"""A real JupyterLab or Notebook 7 on loopback, with one notebook open and its first cell run."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
from browser import launch_chromium

LAPTOP_VIEWPORT = {"width": 1280, "height": 800}


class Notebook:
    def __init__(self, page, problems):
        self.page, self.problems = page, problems
        self.explorer = page.locator(".tlloc-explorer")

    def run_command(self, name, **arguments):
        self.page.evaluate("([name, args]) => void window.jupyterapp.commands.execute(name, args)", [name, arguments])

    def run_cell(self, code):
        """Execute `code` in the notebook's kernel and return its stdout."""
        script = """async (code) => {
            const {content, sessionContext} = window.jupyterapp.shell.currentWidget;
            const future = sessionContext.session.kernel.requestExecute({code});
            let text = "";
            future.onIOPub = ({content}) => { text += content.text ?? content.evalue ?? ""; };
            await future.done;
            return text;
        }"""
        return self.page.evaluate(script, code).strip()

    def wait_until_idle(self):
        self.page.wait_for_selector(".tlloc-explorer[aria-busy=false]")


@contextmanager
def launch_jupyterlab(directory, first_cell, viewport=LAPTOP_VIEWPORT, notebook_7=False):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(first_cell)], metadata=kernel)
    nbformat.write(notebook, directory / "explore.ipynb")
    token = secrets.token_hex()
    runtime = directory / "runtime"
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"]
    # Nothing may be fetched: no news, no check for updates, and no list of extensions.
    options += ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--JupyterNotebookApp.expose_app_in_browser=True"] * notebook_7
    environment = {
        name: str(runtime) for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    }
    settings = runtime / "lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    with (directory / "log").open("w") as log:
        command = [sys.executable, "-m", "notebook" if notebook_7 else "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=directory, env=os.environ | environment, stdout=log, stderr=log)
    try:
        address = _wait_for_address(server, runtime)
        with launch_chromium(allowed=(address, "blob:"), viewport=viewport) as (page, problems):
            page.set_default_timeout(120_000)
            page.goto(f"{address}{'notebooks' if notebook_7 else 'doc/tree'}/explore.ipynb?token={token}")
            page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
            )
            open_notebook = Notebook(page, problems)
            page.evaluate("window.jupyterapp.shell.collapseLeft()")
            open_notebook.run_command("notebook:run-all-cells")
            yield open_notebook
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(60)


def _wait_for_address(server, runtime):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        for file in runtime.glob("jpserver-*.json"):
            if text := file.read_text():
                return json.loads(text)["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start: {(runtime.parent / 'log').read_text()}")
