def office_hours(call):
    return None
