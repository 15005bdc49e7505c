"""Predicts which config is fastest at a shape or on a device that nobody tuned. It needs NumPy alone.

With `logs`, one kernel's trials at any shapes and on any devices:

    predictor = Predictor(logs)                         # model.py
    predictor.predict(subject, candidates)              # their times relative to the fastest, and how sure that is
    predictor.rankings([(subject, candidates)])         # the candidates in order, for many shapes at once
    next_trials(predictor, [(subject, candidates)], 8)  # acquisition.py: where to measure next, and what
    held_out(logs)                                      # validation.py: the loss at shapes that it has not seen
"""
