"""Running a script under the doctor, in one process or many."""
