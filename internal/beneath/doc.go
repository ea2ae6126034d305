// Package beneath is what package net calls in a program that rnet go has built.
//
// There this package and all that it imports are part of the standard library, and
// their "net" is a twin of the real one, whose sockets are the real one's on loan.
// The real net makes every socket, and wraps every error. So the errors here are
// bare, and no value of the twin's types may reach the program.
package beneath
