// SPDX-License-Identifier: Apache-2.0

// Prints the exports of the package in the working directory, as JSON.
package main

import (
	"encoding/json"
	"go/importer"
	"go/token"
	"go/types"
	"log"
	"os"
	"strings"
)

func main() {
	folder, err := os.Getwd()
	if err != nil {
		log.Fatal(err)
	}
	from := importer.ForCompiler(token.NewFileSet(), "source", nil).(types.ImporterFrom)
	pkg, err := from.ImportFrom("detsample", folder, 0)
	if err != nil {
		log.Fatal(err)
	}
	exports := map[string]string{}
	for _, name := range pkg.Scope().Names() {
		if !token.IsExported(name) {
			continue
		}
		switch object := pkg.Scope().Lookup(name).(type) {
		case *types.Const:
			exports[name] = spell(object.Type()) + " = " + object.Val().ExactString()
		case *types.TypeName:
			addType(exports, name, object.Type())
		default:
			exports[name] = spell(object.Type())
		}
	}
	if err := json.NewEncoder(os.Stdout).Encode(exports); err != nil {
		log.Fatal(err)
	}
}

func addType(exports map[string]string, name string, t types.Type) {
	exports[name] = "type " + spell(t.Underlying())
	if fields, ok := t.Underlying().(*types.Struct); ok {
		exports[name] = "type struct"
		for i := 0; i < fields.NumFields(); i++ {
			if field := fields.Field(i); field.Exported() {
				text := spell(field.Type()) + " " + fields.Tag(i)
				exports[name+"."+field.Name()] = strings.TrimSpace(text)
			}
		}
	}
	methods := types.NewMethodSet(types.NewPointer(t))
	for i := 0; i < methods.Len(); i++ {
		if method := methods.At(i).Obj(); method.Exported() {
			exports[name+"."+method.Name()] = spell(method.Type())
		}
	}
}

// spell leaves out the names of parameters, which no caller depends on.
func spell(t types.Type) string {
	if f, ok := t.(*types.Signature); ok {
		t = types.NewSignatureType(nil, nil, nil, unnamed(f.Params()), unnamed(f.Results()), f.Variadic())
	}
	text := types.TypeString(t, (*types.Package).Name)
	return strings.ReplaceAll(text, "detsample.", "")
}

func unnamed(tuple *types.Tuple) *types.Tuple {
	vars := make([]*types.Var, tuple.Len())
	for i := range vars {
		vars[i] = types.NewParam(token.NoPos, nil, "", tuple.At(i).Type())
	}
	return types.NewTuple(vars...)
}
