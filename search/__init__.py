"""Search spaces, search strategies and the learned policy, behind the ask-and-tell interface of `study.Study`."""
