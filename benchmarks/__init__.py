"""Speed and traffic figures. They are run by hand, never as tests."""
