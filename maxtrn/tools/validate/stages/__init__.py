"""The stages of a suite. Each is a function of the `Session`, and of a cell if it runs once for each.

A stage that passes returns a sentence for the report. One that fails raises a `MaxtrnError`, and one that has nothing
to do or to judge raises `StageSkipped` or `StageRecorded`.
"""
