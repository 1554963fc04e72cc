def assert_one_error_line(code, out, err, text):
    lines = [line for line in err.splitlines() if not line.startswith("Loading ")]
    assert (code != 0, out, len(lines)) == (True, "", 1), err
    assert text in lines[0]
