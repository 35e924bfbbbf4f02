model: test
