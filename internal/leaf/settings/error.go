package settings

// An Error is a failure that unsetting a variable would end.
type Error struct {
	Variable string
	error
}

func (e *Error) Unwrap() error { return e.error }

// Blame makes err, unless it is nil, an [Error] of v with the same text.
func (v Variable[T]) Blame(err error) error {
	if err == nil {
		return nil
	}
	return &Error{v.Name, err}
}
