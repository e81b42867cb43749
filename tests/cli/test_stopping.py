import os
import signal

import pytest

from tests.cli.runner import BROKEN, CUT_CODE, MODEL, Running, doctor, read_report, wait_for, write

WAIT = """
    import time
    try:
        open("ready", "w").close()
        time.sleep(60)
    finally:
        print("unwound")
"""


def signalled(number, *script):
    running = Running("doctor", "--output", "report.json", write("train.py", *script))
    wait_for("ready")
    os.kill(running.process.pid, number)
    return running.wait(), read_report()


@pytest.mark.parametrize(
    ("number", "printed"), [(signal.SIGINT, "unwound\n"), (signal.SIGTERM, ""), (signal.SIGHUP, "")]
)
def test_a_signal_ends_the_script_as_it_would_and_the_report_is_whole(number, printed):
    reset = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    result, report = signalled(number, BROKEN, reset, WAIT)
    assert (result.status, result.stdout, report["script_exit"]) == (1, printed, 128 + number)
    assert [finding["code"] for finding in report["findings"]] == [CUT_CODE]


def test_sigterm_while_stuck_in_c():
    stuck = """
        import datetime, threading
        threading.Timer(0.3, lambda: open("ready", "w").close()).start()
        torch.distributed.HashStore().wait(["never"], datetime.timedelta(seconds=200))
    """
    result, report = signalled(signal.SIGTERM, BROKEN, stuck)
    assert (result.status, report["script_exit"], report["failure"]) == (1, 143, None)


def test_the_scripts_own_handler_keeps_control():
    graceful = """
        import signal, sys
        def stop(number, frame):
            if callable(previous):
                previous(number, frame)
            sys.exit(0)
        previous = signal.signal(signal.SIGTERM, stop)
    """
    result, report = signalled(signal.SIGTERM, BROKEN, graceful, WAIT)
    assert (result.stdout, report["script_exit"]) == ("unwound\n", 0)


def test_os_exit():
    result, report = doctor(write("train.py", BROKEN, "import os; os._exit(9)"))
    assert (result.status, report["script_exit"], report["backward_passes"]) == (1, 9, 3)


@pytest.mark.parametrize(
    ("training", "passes"),
    [
        ("try:\n    train(model, 10**9)\nexcept Exception:\n    print('caught')", 4),
        (
            "import threading; threading.Thread(target=train, args=(model, 10**9)).start()\nwhile True: pass",
            4,
        ),
        ("import threading; threading.Timer(200, print).start(); train(model, 10**9)", 4),
        ("while True:\n    try:\n        train(model)\n    except:\n        pass", 5),
    ],
    ids=["loop", "in-a-thread", "beside-a-thread", "bare-except"],
)
def test_max_steps(training, passes):
    result, report = doctor("--max-steps", "4", write("train.py", MODEL, "model = Net(False)\n", training))
    assert (result.status, result.stdout, result.stderr.count("\n")) == (0, "", 1)
    assert (report["script_exit"], report["backward_passes"]) == (None, passes)
