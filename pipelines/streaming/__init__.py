"""The pipeline on Ray: session, row stores, actor pool and streams."""
