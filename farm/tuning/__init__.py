"""The coordinator: it joins the search, the workers and the store."""
