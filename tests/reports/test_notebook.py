"""The doctor and its cell magic under Jupyter."""

from jupyter_client.manager import start_new_kernel

from tests.cli.runner import CUT_CODE, CUT_LINE, MODEL


def test_in_a_real_kernel(tmp_path):
    manager, client = start_new_kernel(cwd=tmp_path)

    def run(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=120)["content"]
        return reply, [message["content"]["data"] for message in messages if "data" in message["content"]]

    try:
        run(MODEL)
        _, (shown,) = run("import torchrules\nwith torchrules.doctor() as report:\n    train(Net(cut=True))")
        assert f"--> In[1]:{CUT_LINE}" in shown["text/plain"] and f"In[1]:{CUT_LINE}" in shown["text/html"]

        run("%load_ext torchrules")
        _, (shown, value) = run(f"%%doctor --trace all\n\n{MODEL}model = Net(cut=True)\ntrain(model)\n6 * 7")
        assert f"--> In[4]:{CUT_LINE + 2}" in shown["text/plain"] and value["text/plain"] == "42"

        reply, (shown,) = run(f"%%doctor --ignore {CUT_CODE}\ntrain(model)\n1 / 0")
        assert reply["ename"] == "ZeroDivisionError" and "the script failed" in shown["text/plain"]
        assert "_magic.py" not in "".join(reply["traceback"])
        assert len(run("%%doctor\n6 * 7;  # Not shown.")[1]) == 1
        assert "with torchrules.doctor()" in run("%%doctor\nawait something()")[0]["evalue"]
        assert run("%%doctor --verfy\npass")[0]["ename"] == "UsageError"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
