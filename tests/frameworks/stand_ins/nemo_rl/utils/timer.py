class TimeoutChecker:
    def check_save(self):
        return False
