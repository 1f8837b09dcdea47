from .trees import chow_liu as chow_liu
