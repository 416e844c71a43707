from .module import Model
