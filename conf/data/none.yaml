_name_: none
